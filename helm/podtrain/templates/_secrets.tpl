{{/* Every submitter can read the site's defaults, so they are held to the same rules as an experiment. */}}
{{- define "podtrain.refuseSecrets" -}}
{{- $names := keys (dig "cluster" "env" dict .) -}}
{{- $spec := dig "cluster" "pod" "spec" dict . -}}
{{- range concat ($spec.containers | default list) ($spec.initContainers | default list) -}}
  {{- range .env -}}
    {{- if hasKey . "value" }}{{ $names = append $names (toString .name) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $names -}}
  {{- if regexMatch "(?i)((^|_)(SECRET|TOKEN|(API|ACCESS|ACCOUNT|PRIVATE|SECRET|STORAGE)_?KEY(_ID)?|CONNECTION_STRING)|PASSWORD|PASSWD|PASSPHRASE)$" . -}}
    {{- fail (printf "site.cluster: %s is a secret. Put it in a Kubernetes Secret, and name that in site.cluster.secrets." .) -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch "://[^/\"@]*:[^/\"@]*@" (toJson .) -}}
  {{- fail "site: a URL holds a password. Put it in a Kubernetes Secret, and name that in site.cluster.secrets." -}}
{{- end -}}
{{- end }}
