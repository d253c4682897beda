from ax_api.cli.text import TerminalSanitizer


def test_control_codes_are_spelled_out_and_colours_dropped():
    data = "\x1b[31mred\x1b[0m\t\x1b]0;title\x07 \x9b2J".encode() + b"\xff\n"
    assert TerminalSanitizer().feed(data) == "red\t\\x1b]0;title\\x07 \\x9b2J\\xff\n"


def test_characters_and_line_ends_may_be_split_between_chunks():
    sanitizer = TerminalSanitizer()
    assert "".join(sanitizer.feed(bytes([byte])) for byte in "é\r\n1%\r2%\n\n".encode()) == "é\n1%\n2%\n\n"
    assert sanitizer.feed(b"\xc3", final=True) == "\\xc3"
