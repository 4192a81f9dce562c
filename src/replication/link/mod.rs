//! The link between nodes: frames over TCP or TLS. The answers on a connection come in the order of its requests.

mod connection;
mod socket;
pub mod wire;

pub use connection::{Connection, Dialer};
pub use socket::{MAX_FRAME, SMALL_FRAME, Socket, read_frame, write_frame};
