{{- /*
Values:
  manifests  YAML documents, as one string
  encoded    the same in base64, for what is too long to show in a plan
  ended      true: emit nothing
  secret     {name, keys}: fail unless that Secret has those keys. Its values go nowhere.
A mirror's manifests are copied into files/.
*/}}
{{- if not .Values.ended }}
{{- with .Values.secret }}
{{- $found := (lookup "v1" "Secret" $.Release.Namespace .name).data | default dict }}
{{- range .keys }}
{{- if not (get $found .) }}
{{- fail (printf "the secret %s has no value; run `tunestack secret set %s`" . .) }}
{{- end }}
{{- end }}
{{- end }}
{{ .Values.manifests }}
---
{{ .Values.encoded | default "" | b64dec }}
{{- range $path, $_ := .Files.Glob "files/*" }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
