//! A transport that sends tensors over the hosts' channel: for CPU threads and processes. It has ended when it returns.

use super::channel::{Channel, Kind};
use super::{Op, Pending, Transport};
use crate::kernels::bytes;
use crate::kernels::clock::Mark;
use crate::kernels::device::{copy_to, empty, overwrite};
use crate::kernels::transfer::join_threads;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::sync::Arc;

pub struct HostTransport {
    pub channel: Arc<Channel>,
    pub ranks: Vec<usize>,
}

impl Transport for HostTransport {
    fn start(&self, ops: Vec<Op>, timed: bool) -> Result<Pending> {
        let Some(first) = ops.first() else { return Ok(Pending::default()) };
        let (Op::Sum(tensor)
        | Op::Broadcast { tensor, .. }
        | Op::Send { tensor, .. }
        | Op::Receive { tensor, .. }) = first;
        let mark = || timed.then(|| Mark::now(tensor.device())).transpose();
        let start = mark()?;
        ops.iter().filter(|_| self.ranks.len() > 1).try_for_each(|op| self.run(op))?;
        Ok(Pending { join: None, span: start.zip(mark()?) })
    }
}

impl HostTransport {
    fn run(&self, op: &Op) -> Result<()> {
        let (channel, first) = (&*self.channel, self.ranks[0]);
        match op {
            Op::Send { tensor, to } => send(channel, tensor, self.ranks[*to]),
            Op::Receive { tensor, from } => receive(channel, tensor, self.ranks[*from]),
            Op::Broadcast { tensor, from } => self.broadcast(tensor, self.ranks[*from]),
            Op::Sum(tensor) if channel.rank != first => {
                send(channel, tensor, first).and_then(|()| self.broadcast(tensor, first))
            }
            Op::Sum(tensor) => {
                let wide = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                let mut total = copy_to(tensor, &Device::Cpu)?.to_dtype(wide)?;
                let part = empty(tensor.shape(), tensor.dtype(), &Device::Cpu)?;
                for &rank in &self.ranks[1..] {
                    receive(channel, &part, rank)?;
                    total = (total + part.to_dtype(wide)?)?;
                }
                overwrite(tensor, &copy_to(&total.to_dtype(tensor.dtype())?, tensor.device())?)?;
                self.broadcast(tensor, first)
            }
        }
    }

    fn broadcast(&self, tensor: &Tensor, from: usize) -> Result<()> {
        if self.channel.rank != from {
            return receive(&self.channel, tensor, from);
        }
        self.ranks
            .iter()
            .filter(|&&rank| rank != from)
            .try_for_each(|&rank| send(&self.channel, tensor, rank))
    }
}

/// Sends the bytes of a contiguous tensor on any device.
pub fn send(channel: &Channel, tensor: &Tensor, to: usize) -> Result<()> {
    settle(tensor)?;
    bytes::read(tensor, &mut |piece| channel.send(to, Kind::Data, piece.into()))
}

/// Overwrites a contiguous tensor on any device with what [`send`] sent.
pub fn receive(channel: &Channel, tensor: &Tensor, from: usize) -> Result<()> {
    settle(tensor)?;
    // The two devices may cut a tensor into pieces of different sizes.
    let mut unread = std::io::Cursor::new(Vec::new());
    bytes::write(tensor, &mut |mut piece| {
        while !piece.is_empty() {
            match std::io::Read::read(&mut unread, piece)? {
                0 => {
                    unread = std::io::Cursor::new(channel.receive(
                        from,
                        Kind::Data,
                        "a transfer",
                        channel.limit,
                    )?)
                }
                read => piece = &mut piece[read..],
            }
        }
        Ok(())
    })?;
    if unread.position() != unread.get_ref().len() as u64 {
        bail!("rank {from} sent more bytes than {tensor:?} holds; all ranks must make the same calls");
    }
    Ok(())
}

fn settle(tensor: &Tensor) -> Result<()> {
    join_threads(tensor.device()).and_then(|()| tensor.device().synchronize())
}
