apiVersion: batch/v1
kind: Job
metadata:
  name: old-job
  labels:
    app.kubernetes.io/name: podtrain
    podtrain/job: old-job
    podtrain/kind: job
  annotations:
    podtrain/output: s3://bucket/runs/old-job
    podtrain/experiment-digest: "65e2c674be220006"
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
        containerName: pytorch
        operator: In
        values:
        - 1
        - 2
    - action: Ignore
      onExitCodes:
        containerName: pytorch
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
        podtrain/job: old-job
        podtrain/kind: job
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
      - name: pytorch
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
        - name: PET_NNODES
          value: "2"
        - name: PET_NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        - name: PET_NPROC_PER_NODE
          value: "1"
        - name: PET_MASTER_ADDR
          value: old-job-0.old-job
        - name: PET_MASTER_PORT
          value: "23456"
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
          value: job
        - name: PODTRAIN_JOB_NAME
          value: old-job
        - name: PODTRAIN_VERSION
          value: "0.1.0"
        - name: PODTRAIN_EXPERIMENT
          value: '{"name":"old-job","task":"probe","seed":7,"output":"s3://bucket/runs/old-job","model":{"type":"single_linear","dim_hidden":512,"activation":"relu","dropout":0.0,"pooling":"mean","criterion":"mse","criterion_params":{},"classifies":false,"also_cache":[]},"data":{"train":"s3://bucket/line.csv","val_fraction":0.2,"split_seed":42,"workers":0,"features":["x"],"targets":["y"]},"storage":{},"train":{"max_steps":9,"batch_size":32,"shuffle":true,"precision":"fp32","device":"auto","gradient_checkpointing":false,"compile":false},"optimizer":{"type":"adamw","lr":0.001,"weight_decay":0.0,"betas":[0.9,0.999],"eps":1e-08,"amsgrad":false},"schedule":{"type":"constant","min_lr":0.0},"validation":{"metric":"loss","on_train":false},"checkpoint":{"every_seconds":600.0,"keep":3},"logging":{"every_steps":50,"tensorboard":false},"cluster":{"kind":"job","image":"example.test/podtrain:0.1.0","nodes":2,"cpu":"50m","gpus":0,"env":{"NOTE":"$$(HOME) costs $$$$5"},"secrets":["store"],"queue_system":"kueue","grace_seconds":120,"max_failures":3,"stall_seconds":1800,"pod":{"spec":{"nodeSelector":{"example.test/pool":"absent"}}}}}'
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
      subdomain: old-job
---
apiVersion: v1
kind: Service
metadata:
  name: old-job
  labels:
    app.kubernetes.io/name: podtrain
    podtrain/job: old-job
    podtrain/kind: job
  annotations:
    podtrain/output: s3://bucket/runs/old-job
    podtrain/experiment-digest: "65e2c674be220006"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: old-job
  ports:
  - name: rendezvous
    port: 23456
