"""OpenAI's files and batches, kept in `serve.storage_dir`."""
