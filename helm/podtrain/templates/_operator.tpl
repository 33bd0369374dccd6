{{/* Not empty if the Prometheus operator's `kind` is to be used. */}}
{{- define "podtrain.usesOperator" -}}
{{- $choice := toString .root.Values.monitoring.operator -}}
{{- $served := .root.Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" .kind) -}}
{{- if or (eq $choice "true") (and (eq $choice "auto") $served) }}yes{{ end -}}
{{- end }}
