{{- with .Values.submitters }}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "podtrain.metadata" (dict "root" $ "name" "podtrain-submitter") }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podtrain-submitter
subjects:
  {{- range . }}
  - kind: {{ .kind }}
    name: {{ quote .name }}
    {{- if eq .kind "ServiceAccount" }}
    namespace: {{ .namespace | default $.Release.Namespace | quote }}
    {{- else }}
    apiGroup: rbac.authorization.k8s.io
    {{- end }}
  {{- end }}
{{- end }}
