"""The one place that states opweld's version."""

VERSION = "0.1.0"
