# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podtrain
  labels:
    app.kubernetes.io/part-of: podtrain
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: podtrain
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: podtrain
  - ports:
    - port: metrics
      protocol: TCP
