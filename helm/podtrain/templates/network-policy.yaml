{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "podtrain.metadata" (dict "root" $ "name" "podtrain") }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: podtrain
  policyTypes: [Ingress]
  ingress:
    # Every port, because Gloo and NCCL choose their own after the rendezvous.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: podtrain
    - ports:
        - port: metrics
          protocol: TCP
      {{- with .metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .extraIngress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
