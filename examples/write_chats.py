"""Write made-up support chats, to try docs/secrets.md without an export: python write_chats.py COUNT > chats.jsonl"""

import json
import sys

from splitaudit.corpus.synthetic import generate_support_chats

for chat in generate_support_chats(int(sys.argv[1])):
    print(json.dumps(chat))
