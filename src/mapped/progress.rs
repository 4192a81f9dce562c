//! What the allocator needs to know of the log whose segments it prepares.

use std::fmt::Debug;

use crate::sync::Watermark;

pub trait LogProgress: Debug + Send + Sync {
    /// The end of the last append. Segments are prepared and warmed ahead of it.
    fn written(&self) -> &Watermark;

    /// The end of what is synced. Segments are closed behind it.
    fn durable(&self) -> &Watermark;

    /// Reaches 1 when the allocator must end.
    fn stopped(&self) -> &Watermark;

    /// Counts the times that the log's end has been moved.
    fn restarts(&self) -> &Watermark;

    /// About how many bytes one sync covers. It decides how pages are warmed.
    fn span_bytes(&self) -> u64;
}
