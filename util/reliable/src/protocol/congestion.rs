//! The congestion window: slow start, then additive increase and multiplicative decrease.

/// What a packet costs a queue beyond its payload, so that tiny ones cannot flood it.
const PACKET_COST: usize = 512;

/// The first window, in packets (RFC 6928).
const FIRST_PACKETS: usize = 10;

/// The least window holds enough small packets for a loss to show without a timeout.
const LEAST: usize = 8 << 10;

/// What a payload counts for in the window.
pub fn weight(len: usize) -> usize {
    len + PACKET_COST
}

#[derive(Debug)]
pub struct Congestion {
    window: usize,
    /// The weight of a full packet.
    packet: usize,
    ceiling: usize,
    /// Zero until the first loss ends slow start.
    last_loss_serial: u64,
    /// Weight acknowledged since the window last grew.
    credit: usize,
}

impl Congestion {
    pub fn new(payload: usize, ceiling: usize) -> Self {
        let mut congestion = Self { window: 0, packet: 0, ceiling, last_loss_serial: 0, credit: 0 };
        congestion.set_payload(payload);
        congestion
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// Follows a change in the size of a full packet.
    pub fn set_payload(&mut self, payload: usize) {
        self.packet = weight(payload);
        let packets = if self.last_loss_serial == 0 { FIRST_PACKETS } else { 2 };
        self.window = self.window.max(packets * self.packet).min(self.ceiling);
    }

    /// A packet arrived while the window was what held the sender back.
    pub fn grow(&mut self, serial: u64, weight: usize) {
        if self.last_loss_serial == 0 {
            self.window += weight;
        } else if serial > self.last_loss_serial {
            self.credit += weight;
            if self.credit >= self.window {
                self.credit = 0;
                self.window += self.packet;
            }
        }
        self.window = self.window.min(self.ceiling);
    }

    /// A packet was lost. Returns whether it is the first of those sent since the last loss.
    pub fn shrink(&mut self, serial: u64, newest_serial: u64) -> bool {
        let first = serial > self.last_loss_serial;
        if first {
            self.last_loss_serial = newest_serial;
            // CUBIC's factor (RFC 9438).
            self.window = (self.window / 10 * 7).max(2 * self.packet).max(LEAST);
            self.credit = 0;
        }
        first
    }
}
