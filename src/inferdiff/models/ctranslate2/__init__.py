"""CTranslate2 folders: the reader, which an adapter may import, and the artifact."""
