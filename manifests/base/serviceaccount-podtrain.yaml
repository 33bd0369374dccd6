# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podtrain
  labels:
    app.kubernetes.io/part-of: podtrain
automountServiceAccountToken: false
