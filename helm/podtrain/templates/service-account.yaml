{{- with .Values.serviceAccount }}
{{- if and .create .name }}
apiVersion: v1
kind: ServiceAccount
{{ include "podtrain.metadata" (dict "root" $ "name" .name "annotations" .annotations) }}
automountServiceAccountToken: false
{{- with .imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
