# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: podtrain
  labels:
    app.kubernetes.io/part-of: podtrain
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podtrain
  podMetricsEndpoints:
  - port: metrics
    interval: 15s
