"""moto's server on the given port. Each line of input is "start" or "stop", and is echoed when it is done.

moto keeps its objects in memory, so an outage closes the port and leaves the process alive.
"""

import sys

from moto.iam.access_control import S3IAMRequest
from moto.s3.exceptions import NoSuchUpload, S3AccessDeniedError
from moto.s3.models import MultipartDict
from moto.server import ThreadedMotoServer


def no_such_upload(_, upload_id):
    raise NoSuchUpload(upload_id)


def refuse_unsigned(request, real=S3IAMRequest.__init__, **arguments):
    if "Authorization" not in arguments["headers"]:
        raise S3AccessDeniedError
    real(request, **arguments)


# In these two cases moto fails with a KeyError and answers 500, which a client retries. S3 answers as above.
MultipartDict.__missing__ = no_such_upload
S3IAMRequest.__init__ = refuse_unsigned

server = ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False)
for line in sys.stdin:
    {"start": server.start, "stop": server.stop}[line.strip()]()
    print(line.strip(), flush=True)
