//! The link between nodes: frames over TCP or TLS. The answers on a connection come in the order of its requests.

mod carrier;
mod connection;
mod socket;
pub mod wire;

pub use carrier::{Callers, Carrier, Socket, Tcp};
pub use connection::{Connection, Dialer};
pub use socket::{MAX_FRAME, SMALL_FRAME, read_frame, write_frame};
