"""The stated limits on input. The docs on logs, rules and serving list them for users."""

PAGE_ITEMS = 2_000
LIST_LENGTH = 100_000
USED_LIST_LENGTH = 1_000
VECTOR_WIDTH = 8_192
TEXT_CHARACTERS = 2_000  # that are read of one text; the rest is ignored
CSV_CELL_BYTES = 16 << 20
CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 16
CONFIG_VALUES = 100_000
GRADES = 32
BEAM = 1_024
SLICES = 200
AMOUNT = 1e15  # of one event, and its quantity. Anything larger is a placeholder
RULE_VALUES = 50_000

BODY_BYTES = 16 << 20
REQUEST_ITEMS = 1_000
REQUEST_PAGE_SIZE = 1_000
REQUEST_RULES = 16
WRITE_ROWS = 10_000  # events, items or users in one request
WRITE_SHAPES = 500  # ways in which one request's rows may name their ids and times
JOURNAL_BYTES = 8 << 30  # of one log, that may wait on the server's own disk
ID_CHARACTERS = 1_000  # of an id that is written to the store
QUEUE = 32
CONNECTIONS = 512  # per worker; half of the usual limit on file descriptors
UPLOAD_BYTES = 64 << 20  # of unfinished bodies that one worker holds at a time
SILENT_SECONDS = 10
KEEP_ALIVE_SECONDS = 75  # above a load balancer's usual 60, so that it is the one to close an idle connection
DRAIN_SECONDS = 1

KEPT_EVENTS = USED_LIST_LENGTH  # per user and label
IDLE_DAYS = 90  # without a write, after which the store forgets a user
