# The experiment of manifests/example-job.yaml.
name: intents
task: classification
output: s3://my-bucket/runs/intents
model: {pretrained: google/bert_uncased_L-2_H-128_A-2}
data: {train: s3://my-bucket/intents.csv, val_fraction: 0.1, text: text, label: label}
train: {epochs: 3, batch_size: 32}
optimizer: {type: adamw, lr: 1e-3}
validation: {metric: accuracy}
cluster:
  kind: job
  image: registry.example.org/podtrain:0.3.0
  nodes: 2
  cpu: 2
  memory: 4Gi
  secrets: [store]
  service_account: podtrain
