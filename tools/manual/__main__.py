from manual import current_files

for path, text in current_files().items():
    path.write_text(text)
