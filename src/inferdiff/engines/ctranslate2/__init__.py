"""The CTranslate2 engine, and its own plainest path as the reference for a folder without an original."""
