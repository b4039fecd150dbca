"""Work on whole sessions, in short steps beside running hosts: export, import, verify, purge."""
