"""Conversations, chat templates and tokenization."""
