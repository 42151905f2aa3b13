"""Read and write traffic files: recordings, HAR files and mitmproxy flow files."""
