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
    {{- if not .perJob }}
    # Every port, because Gloo and NCCL choose their own after the rendezvous.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: podtrain
    {{- end }}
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
{{- if .perJob }}
---
# For jobs that have no policy of their own, such as those that were submitted before perJob was set.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "podtrain.metadata" (dict "root" $ "name" "podtrain-shared") }}
spec:
  podSelector: &shared
    matchLabels:
      app.kubernetes.io/name: podtrain
    matchExpressions:
      - {key: podtrain/isolated, operator: DoesNotExist}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *shared
{{- end }}
{{- end }}
{{- end }}
