# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../base
- configmap-podtrain-prometheus.yaml
