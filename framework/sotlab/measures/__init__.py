"""Performance measures: from runs and ground truth to scores, without any file access."""
