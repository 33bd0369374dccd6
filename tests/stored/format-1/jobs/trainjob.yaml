apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: old-trainjob
  labels:
    app.kubernetes.io/name: podtrain
    podtrain/job: old-trainjob
    podtrain/kind: trainjob
    trainer.kubeflow.org/framework: torch
  annotations:
    podtrain/output: s3://bucket/runs/old-trainjob
    podtrain/experiment-digest: "9bb527d8b5bc3066"
spec:
  mlPolicy:
    numNodes: 2
    torch: {}
  template:
    spec:
      network:
        publishNotReadyAddresses: true
      replicatedJobs:
      - name: node
        template:
          metadata:
            labels:
              trainer.kubeflow.org/trainjob-ancestor-step: trainer
          spec:
            completionMode: Indexed
            completions: 2
            parallelism: 2
            backoffLimitPerIndex: 10
            maxFailedIndexes: 0
            podReplacementPolicy: Failed
            podFailurePolicy:
              rules:
              - action: FailJob
                onExitCodes:
                  containerName: node
                  operator: In
                  values:
                  - 1
                  - 2
              - action: Ignore
                onExitCodes:
                  containerName: node
                  operator: In
                  values:
                  - 137
                  - 143
              - action: Ignore
                onPodConditions:
                - type: DisruptionTarget
                  status: "True"
            template:
              metadata:
                labels:
                  app.kubernetes.io/name: podtrain
                  podtrain/job: old-trainjob
                  podtrain/kind: trainjob
                  sidecar.istio.io/inject: "false"
                annotations:
                  prometheus.io/scrape: "true"
                  prometheus.io/port: "9464"
                  sidecar.istio.io/inject: "false"
              spec:
                restartPolicy: Never
                terminationGracePeriodSeconds: 120
                automountServiceAccountToken: false
                enableServiceLinks: false
                securityContext:
                  runAsNonRoot: true
                  runAsUser: 1000
                  runAsGroup: 1000
                  fsGroup: 1000
                  fsGroupChangePolicy: OnRootMismatch
                  seccompProfile:
                    type: RuntimeDefault
                containers:
                - name: node
                  image: example.test/podtrain:0.1.0
                  command:
                  - python
                  - "-m"
                  - train_entry
                  ports:
                  - name: rendezvous
                    containerPort: 23456
                  - name: metrics
                    containerPort: 9464
                  env:
                  - name: PODTRAIN_NAMESPACE
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.namespace
                  - name: HOME
                    value: /tmp
                  - name: USER
                    value: podtrain
                  - name: HF_HOME
                    value: /cache/huggingface
                  - name: PODTRAIN_CACHE
                    value: /cache/podtrain
                  - name: PYTHONUNBUFFERED
                    value: "1"
                  - name: OMP_NUM_THREADS
                    value: "1"
                  - name: NOTE
                    value: $$(HOME) costs $$$$5
                  - name: PODTRAIN_JOB_KIND
                    value: trainjob
                  - name: PODTRAIN_JOB_NAME
                    value: old-trainjob
                  - name: PODTRAIN_VERSION
                    value: "0.1.0"
                  - name: PODTRAIN_EXPERIMENT
                    value: '{"name":"old-trainjob","task":"probe","seed":7,"output":"s3://bucket/runs/old-trainjob","model":{"type":"single_linear","dim_hidden":512,"activation":"relu","dropout":0.0,"pooling":"mean","criterion":"mse","criterion_params":{},"classifies":false,"also_cache":[]},"data":{"train":"s3://bucket/line.csv","val_fraction":0.2,"split_seed":42,"workers":0,"features":["x"],"targets":["y"]},"storage":{},"train":{"max_steps":9,"batch_size":32,"shuffle":true,"precision":"fp32","device":"auto","gradient_checkpointing":false,"compile":false},"optimizer":{"type":"adamw","lr":0.001,"weight_decay":0.0,"betas":[0.9,0.999],"eps":1e-08,"amsgrad":false},"schedule":{"type":"constant","min_lr":0.0},"validation":{"metric":"loss","on_train":false},"checkpoint":{"every_seconds":600.0,"keep":3},"logging":{"every_steps":50,"tensorboard":false},"cluster":{"kind":"trainjob","image":"example.test/podtrain:0.1.0","nodes":2,"cpu":"50m","gpus":0,"env":{"NOTE":"$$(HOME) costs $$$$5"},"secrets":["store"],"queue_system":"kueue","grace_seconds":120,"max_failures":3,"stall_seconds":1800,"pod":{"spec":{"nodeSelector":{"example.test/pool":"absent"}}}}}'
                  envFrom:
                  - secretRef:
                      name: store
                  resources:
                    requests:
                      cpu: "50m"
                  volumeMounts:
                  - name: tmp
                    mountPath: /tmp
                  - name: cache
                    mountPath: /cache
                  - name: shm
                    mountPath: /dev/shm
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop:
                      - ALL
                    readOnlyRootFilesystem: true
                  terminationMessagePolicy: FallbackToLogsOnError
                volumes:
                - name: tmp
                  emptyDir: {}
                - name: cache
                  emptyDir: {}
                - name: shm
                  emptyDir:
                    medium: Memory
                    sizeLimit: "1Gi"
                nodeSelector:
                  example.test/pool: absent
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: old-trainjob
  labels:
    app.kubernetes.io/name: podtrain
    podtrain/job: old-trainjob
    podtrain/kind: trainjob
  annotations:
    podtrain/output: s3://bucket/runs/old-trainjob
    podtrain/experiment-digest: "9bb527d8b5bc3066"
spec:
  runtimeRef:
    apiGroup: trainer.kubeflow.org
    kind: TrainingRuntime
    name: old-trainjob
  trainer:
    numNodes: 2
    numProcPerNode: 1
