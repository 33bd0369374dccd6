"""Variables that an experiment or a site may not set, and look-alikes that it may."""

SECRET_VARIABLES = {
    "OPENAI_KEY": "q7Hx2LmP9vRt4Zk8",
    "OPENAI_KEY_2": "0f3a9c1be47d5a6288c1",
    "DB_PASS": "12345",
    "DB_PWD": "hidden",
    "GITHUB_PAT": "abcdefghijklmnopqrstuvwx",
    "SIGNING_KEY": "eyJhbGci.eyJzdWIi.SflKxwRJ",
    "SLACK_WEBHOOK_URL": "https://example.test/hidden",
    "MY_CREDENTIALS": "/Base64/ThatBeginsWithASlash0",
    "HUB": "hf_" + "x" * 34,
}
HARMLESS_VARIABLES = {
    "GOOGLE_APPLICATION_CREDENTIALS": "creds/sa.json",
    "SERVICE_CREDENTIALS": "/keys/Service.json",
    "TEXT_KEY": "text",
    "SORT_KEY": "length",
    "CACHE_KEY": "v2",
    "NUM_KEYS": "16",
    "METRIC_KEYS": "loss,f1",
    "S3_KEY": "data/train.csv",
    "MLFLOW_TRACKING_AUTH": "kubernetes",
    "AZURE_TOKEN_CREDENTIALS": "prod",
    "SECRETS_BACKEND": "vault",
    "AWS_SHARED_CREDENTIALS_FILE": "keys",
    "USE_AUTH": "True",
    "MAX_TOKENS": "4096",
    "TOKENIZERS_PARALLELISM": "false",
    "MODEL": "task-with-a-long-name-that-is-no-token-at-all",
}
