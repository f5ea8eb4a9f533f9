from tests.support.attending import calls  # noqa: F401
from tests.support.threads import one_thread  # noqa: F401
