//! The orders that an endpoint has reported, as far as keeping them makes a request wait.

use weft_api::Order;

#[derive(Clone, Copy)]
pub struct Orders {
    /// Some access keeps its place behind an earlier one.
    pub among_accesses: bool,
    /// A fetching atomic keeps its place behind a read.
    pub atomic_after_read: bool,
    /// Some access keeps its place behind a message.
    pub access_after_message: bool,
    /// A message keeps its place behind a write.
    pub message_after_write: bool,
}

impl From<Order> for Orders {
    fn from(order: Order) -> Self {
        let among = Order::RAR | Order::RAW | Order::WAR | Order::WAW;
        let among_rma = Order::RMA_RAR | Order::RMA_RAW | Order::RMA_WAR | Order::RMA_WAW;
        Self {
            among_accesses: order.intersects(among | among_rma),
            atomic_after_read: order.contains(Order::RAR),
            access_after_message: order.intersects(Order::RAS | Order::WAS),
            message_after_write: order.contains(Order::SAW),
        }
    }
}
