# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: v1
kind: ConfigMap
metadata:
  name: podtrain-site
  labels:
    app.kubernetes.io/part-of: podtrain
data:
  site.yaml: |
    cluster:
      service_account: podtrain
    format: 1
    guard: true
