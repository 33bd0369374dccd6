apiVersion: v2
name: podtrain
description: Prepares a namespace for podtrain's jobs, with site defaults, access, a network policy and monitoring.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
