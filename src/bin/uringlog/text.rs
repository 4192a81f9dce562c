//! Reading text files that may have a byte-order mark, UTF-16 or CRLF line ends.

use std::io::{self, BufRead, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub fn decode(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// The next line without its LF or CRLF. `None` at the end of the input.
///
/// It reads at most `limit` + 2 bytes, so the caller can tell that a line is too long without holding all of it.
pub fn read_line(input: impl BufRead, limit: u64, line: &mut Vec<u8>) -> io::Result<Option<&[u8]>> {
    line.clear();
    let len = input.take(limit + 2).read_until(b'\n', line)?;
    if len == 0 {
        return Ok(None);
    }
    Ok(Some(line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)))
}
