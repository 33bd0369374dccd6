"""Variables that an experiment or a site may not set, and look-alikes that it may."""

SECRET_VARIABLES = {
    "OPENAI_KEY": "hidden",
    "OPENAI_KEY_2": "hidden",
    "DB_PASS": "12345",
    "GITHUB_PAT": "hidden",
    "SLACK_WEBHOOK_URL": "https://example.test/hidden",
    "MY_CREDENTIALS": "/Base64/ThatBeginsWithASlash0",
    "HUB": "hf_" + "x" * 34,
}
HARMLESS_VARIABLES = {
    "GOOGLE_APPLICATION_CREDENTIALS": "/keys/Service.json",
    "AWS_SHARED_CREDENTIALS_FILE": "keys",
    "USE_AUTH": "True",
    "MAX_TOKENS": "4096",
    "TOKENIZERS_PARALLELISM": "false",
    "MODEL": "task-with-a-long-name-that-is-no-token-at-all",
}
