import os
import socket

from substrate.system.listening import listening_inodes


def test_it_names_the_listeners_on_a_port_and_no_other_socket():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)):
        port = one.getsockname()[1]
        with socket.create_server(("127.0.0.2", port)) as two, socket.create_connection(("127.0.0.1", port)):
            assert listening_inodes(port) == {os.fstat(each.fileno()).st_ino for each in (one, two)}
    assert listening_inodes(port) == set()
