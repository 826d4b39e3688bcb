//! Parks tensors in host memory and fetches them back, beside a GPU's other work.
//!
//! The copies run on a stream of their own. A tensor on the CPU stays where it is.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

/// The values of a contiguous tensor, in host memory.
pub enum Parked {
    Cpu(Tensor),
    #[cfg(feature = "cuda")]
    Gpu(cuda::HostCopy),
}

/// A tensor that a copy is still reading or writing. When this is dropped, the device's later work
/// waits for that copy.
pub struct Copying {
    #[cfg(feature = "cuda")]
    _wait: Option<cuda::WaitOnDrop>,
    /// This field is dropped last, so that its memory is freed after the copy.
    tensor: Tensor,
}

/// The side stream for the tensors of one device, which is made when it is first needed.
#[derive(Default)]
pub struct Mover {
    #[cfg(feature = "cuda")]
    stream: cuda::SideStream,
}

impl Mover {
    /// Starts to copy a contiguous tensor, once the work that is queued so far has written it.
    pub fn park(&mut self, tensor: &Tensor) -> Result<(Parked, Copying)> {
        #[cfg(feature = "cuda")]
        if tensor.device().is_cuda() {
            let (copy, wait) = cuda::HostCopy::new(&mut self.stream, tensor)?;
            let copying = Copying {
                _wait: Some(wait),
                tensor: tensor.detach(),
            };
            return Ok((Parked::Gpu(copy), copying));
        }
        Ok((Parked::Cpu(tensor.detach()), Copying::done(tensor.detach())))
    }
}

impl Parked {
    /// Starts to copy the values into a new tensor on their device.
    pub fn fetch(&mut self) -> Result<Copying> {
        match self {
            Self::Cpu(tensor) => Ok(Copying::done(tensor.force_contiguous()?)),
            #[cfg(feature = "cuda")]
            Self::Gpu(copy) => {
                let (tensor, wait) = copy.fetch()?;
                Ok(Copying {
                    _wait: Some(wait),
                    tensor,
                })
            }
        }
    }
}

impl Copying {
    fn done(tensor: Tensor) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            _wait: None,
            tensor,
        }
    }

    /// The tensor, for work that is queued from now on. The host does not wait.
    pub fn finish(self) -> Tensor {
        self.tensor
    }
}
