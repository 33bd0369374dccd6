{{/* Every submitter can read the site's defaults, so they are held to the same rules as an experiment. */}}
{{- define "podtrain.refuseSecrets" -}}
{{- $variables := list -}}
{{- range $name, $value := dig "cluster" "env" dict . -}}
  {{- $variables = append $variables (dict "name" $name "value" $value) -}}
{{- end -}}
{{- $spec := dig "cluster" "pod" "spec" dict . -}}
{{- range concat ($spec.containers | default list) ($spec.initContainers | default list) -}}
  {{- range .env -}}
    {{- if hasKey . "value" }}{{ $variables = append $variables . }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- /* The patterns are those of train_entry/redaction.py. */ -}}
{{- range $variables -}}
  {{- $name := toString .name -}}
  {{- $value := toString .value -}}
  {{- $isSure := regexMatch `(?i)((^|_)(SECRET|TOKEN|(API|ACCESS|ACCOUNT|PRIVATE|SECRET|STORAGE)_?KEY(_ID)?|CONNECTION_STRING)|PASSWORD|PASSWD|PASSPHRASE)$` $name -}}
  {{- $isToken := regexMatch `\b(sk-[\w-]{32}|(hf|gh[opsu]|github_pat)_[A-Za-z0-9]{20}|(glpat|xox[abp])-[\w-]{20}|A[KS]IA[A-Z0-9]{16}\b)|-----BEGIN [A-Z ]*PRIVATE KEY` $value -}}
  {{- $mayBe := regexMatch `(?i)SECRET|PASSWORD|API_?KEY|ACCOUNT_?KEY|CREDENTIAL|WEBHOOK|(TOKEN|(^|_)KEYS?|_(PASS|PAT|PWD|SAS|AUTH))(_?\d+)?$` $name -}}
  {{- $isPlace := regexMatch `(?i)_(FILE|PATH|DIR|URI|NAME|ARN)$` $name -}}
  {{- $isPlain := regexMatch `^((?i:true|false)|\d?|\$\(\w+\)|/[a-z0-9_/-]+|/[\w/@-]*\.[\w./@-]*)$` $value -}}
  {{- $isOrdinary := and (regexMatch `^([A-Za-z][a-z_]{0,14}\d{0,2}(, ?[A-Za-z][a-z_]{0,14}\d{0,2})*|\d{1,4}|[\w.][\w./-]*\.[a-z]{1,11}\d?)$` $value) (not (regexMatch `(?i)PASS|PWD` $name)) -}}
  {{- if or $isSure $isToken (and $mayBe (not (or $isPlace $isPlain $isOrdinary))) -}}
    {{- fail (printf "site.cluster: %s is a secret. Put it in a Kubernetes Secret, and name that in site.cluster.secrets." $name) -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch "://[^/\"@]*:[^/\"@]*@" (toJson .) -}}
  {{- fail "site: a URL holds a password. Put it in a Kubernetes Secret, and name that in site.cluster.secrets." -}}
{{- end -}}
{{- end }}
