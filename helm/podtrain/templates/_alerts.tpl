{{/* Alerts are per run and not per pod, so that they outlast a replaced pod and a run that is scraped twice. */}}
{{- define "podtrain.alerts" -}}
{{- $here := ternary "" (printf "{namespace=%q}" .Release.Namespace) .Values.monitoring.allNamespaces -}}
{{- $run := "{{ $labels.namespace }}/{{ $labels.run }}" -}}
{{- with .Values.monitoring.alerts -}}
{{- $warning := merge (dict) (.labels | default dict) (dict "severity" "warning") | toJson -}}
{{- $critical := merge (dict) (.labels | default dict) (dict "severity" "critical") | toJson -}}
groups:
  - name: podtrain
    rules:
      - alert: PodtrainStalled
        expr: time() - max by (namespace, run) (podtrain_last_progress_timestamp_seconds{{ $here }}) > {{ int .stalledSeconds }}
        for: 2m
        labels: {{ $critical }}
        annotations:
          summary: "{{ $run }} has stopped making steps."
          description: A rank may hang, or wait for its data. Read `podtrain logs`.
      - alert: PodtrainNotTraining
        expr: |-
          count by (namespace, run) (podtrain_restarts_total{{ $here }})
            unless on (namespace, run) podtrain_step{{ $here }}
        for: {{ int .notTrainingSeconds }}s
        labels: {{ $warning }}
        annotations:
          summary: "{{ $run }} holds a pod but is not training."
          description: It waits for its other pods, or still prepares its data. Ask `podtrain status`.
      - alert: PodtrainLossNotFinite
        # x * 0 is NaN for NaN and for both infinities. The range keeps the alert up after the pods have ended.
        expr: count by (namespace, run) (last_over_time(podtrain_loss{{ $here }}[15m]) * 0 != 0)
        labels: {{ $critical }}
        annotations:
          summary: "The loss of {{ $run }} is not finite."
          description: The run stops, and keeps its last good checkpoint. Lower the learning rate, or check the data.
      - alert: PodtrainCheckpointStale
        expr: max by (namespace, run) (podtrain_checkpoint_age_seconds{{ $here }}) > {{ int .checkpointStaleSeconds }}
        for: 2m
        labels: {{ $warning }}
        annotations:
          summary: "{{ $run }} has no recent checkpoint."
          description: A crash would lose all steps since the last one. Check the store, and checkpoint.every_seconds.
      - alert: PodtrainCheckpointFailing
        # Failures that a retry has mended are followed by a checkpoint, which resets the age.
        expr: |-
          sum by (namespace, run) (increase(podtrain_checkpoint_failures_total{{ $here }}[5m])) > 0
            and max by (namespace, run) (podtrain_checkpoint_age_seconds{{ $here }}) > 300
        for: 1m
        labels: {{ $critical }}
        annotations:
          summary: "{{ $run }} cannot write to its store."
          description: Check the store's health, its quota and the pods' credentials.
      - alert: PodtrainRestartLoop
        # The count is the run's, but each new pod starts a new series, within which increase() would see no change.
        expr: |-
          max by (namespace, run) (podtrain_restarts_total{{ $here }})
            - min by (namespace, run) (min_over_time(podtrain_restarts_total{{ $here }}[1h])) >= {{ int .restartsPerHour }}
        labels: {{ $warning }}
        annotations:
          summary: "{{ $run }} keeps restarting."
          description: Its pods crash or are evicted. `podtrain status` gives the last reason.
      - alert: PodtrainStraggler
        # Step time would not do: every rank waits for the slowest. The lower quartile is nearer the fast one of two.
        expr: |-
          max by (namespace, run, rank) (avg_over_time(podtrain_compute_duration_seconds{{ $here }}[5m]))
            > on (namespace, run) group_left () {{ .stragglerRatio }} * quantile by (namespace, run) (
              0.25, avg_over_time(podtrain_compute_duration_seconds{{ $here }}[5m]) > 0)
        for: 10m
        labels: {{ $warning }}
        annotations:
          summary: "Rank {{ "{{ $labels.rank }}" }} holds up {{ $run }}."
          description: Its node may be throttled or shared, or it has more of the micro-batches than the others.
{{- end }}
{{- end }}
