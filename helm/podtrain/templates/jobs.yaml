{{- /* Passed on as text, never through tpl: an experiment may hold braces of its own. */}}
{{- range $key, $text := .Values.jobs }}
{{- range regexSplit "(?m)^---\\s*$" $text -1 }}
{{- $object := fromYaml . }}
{{- if $object }}
{{- if ne (dig "metadata" "labels" "app.kubernetes.io/name" "" $object) "podtrain" }}
{{- fail (printf "jobs.%s: expected what `podtrain render` prints. Render the experiment, and pass that." $key) }}
{{- end }}
{{- $namespace := dig "metadata" "namespace" $.Release.Namespace $object }}
{{- if ne $namespace $.Release.Namespace }}
{{- fail (printf "jobs.%s was rendered for the namespace %s, and this release is in %s." $key $namespace $.Release.Namespace) }}
{{- end }}
{{- if eq (dig "kind" "" $object) "TrainJob" }}
{{- include "podtrain.requireRuntime" (dict "root" $ "key" $key "name" $object.spec.runtimeRef.name) }}
{{- end }}
---
{{ trim . }}
{{- end }}
{{- end }}
{{- end }}
