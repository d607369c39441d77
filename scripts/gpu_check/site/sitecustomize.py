"""Makes every Python process of a step write its threads' stacks to a file when it gets SIGUSR2."""

import faulthandler
import os
import signal

_file = os.path.join(os.environ["GPU_CHECK_STEP"], f"{os.getpid()}.stack")
faulthandler.register(signal.SIGUSR2, os.open(_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
