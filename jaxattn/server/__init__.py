"""An OpenAI-compatible HTTP server round an `Engine`. `running.serving` starts one."""
