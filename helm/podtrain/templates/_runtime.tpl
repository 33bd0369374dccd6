{{/*
Fails unless the TrainingRuntime `name` of the job `key` exists. Helm would create the TrainJob first, and Trainer's
webhook would refuse it, leaving the release half installed. Without a cluster, `lookup` gives no list at all.
*/}}
{{- define "podtrain.requireRuntime" -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $runtimes := lookup "trainer.kubeflow.org/v1alpha1" "TrainingRuntime" $namespace "" -}}
{{- if and $runtimes (not (lookup "trainer.kubeflow.org/v1alpha1" "TrainingRuntime" $namespace .name)) -}}
{{- $create := printf "kubectl create -n %s -l trainer.kubeflow.org/framework -f FILE" $namespace -}}
{{- fail (printf "jobs.%s is a TrainJob, which Trainer refuses until its runtime exists. Run `%s` on the rendered file, and then this command again with --take-ownership. Or render the job with --set cluster.kind=job." .key $create) -}}
{{- end -}}
{{- end }}
