//! Convolutions with channels last, and their two gradients. A transposed convolution is the same
//! three passes in other roles.
//!
//! [`Geometry::run`] chooses the route. On a GPU, cuDNN takes what it is good at. Depthwise
//! convolutions have their own kernels, a 1×1 convolution is one matrix product, and on the CPU
//! Winograd's method takes the usual 3×3 kernel. Everything else is unfolded into a matrix
//! (im2col), a bounded part at a time, and multiplied by the weight.
//!
//! A row is the channels at one position of one sample. A tap is one position within the kernel.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cudnn")]
pub mod cudnn;
pub mod winograd;

use crate::kernels::layout::channels::{Columns, copy_columns, transpose};
use crate::kernels::matmul::product::{multiply, narrowed, operand, product};
#[cfg(feature = "cudnn")]
use crate::kernels::runtime::cuda::Gpu;
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Tensor};
use std::ops::Range;

/// The sizes of a convolution. Images and sequences count as volumes whose last sides are 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// The number of spatial axes: 1, 2 or 3.
    pub rank: usize,
    pub batch: usize,
    pub input: [usize; 3],
    pub output: [usize; 3],
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub padding: [usize; 3],
    pub dilation: [usize; 3],
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
}

/// The tensor that a pass computes from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// From the input and the weight.
    Output,
    /// From the output's gradient and the weight.
    InputGrad,
    /// From the input and the output's gradient.
    WeightGrad,
}

impl Geometry {
    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    pub fn input_rows(&self) -> usize {
        self.batch * self.input.iter().product::<usize>()
    }

    pub fn output_rows(&self) -> usize {
        self.batch * self.output.iter().product::<usize>()
    }

    /// The number of terms in one output's sum.
    pub fn depth(&self) -> usize {
        self.taps() * self.in_channels / self.groups
    }

    /// The length of a row of the unfolded matrix: the depth, padded with zeros so that tensor
    /// cores find each row aligned.
    pub fn width(&self) -> usize {
        self.depth().next_multiple_of(8)
    }

    /// Whether this is a 1×1 convolution, whose input is its own unfolded matrix.
    fn is_pointwise(&self) -> bool {
        self.taps() == 1
            && self.input == self.output
            && self.stride == [1; 3]
            && self.padding == [0; 3]
            && self.groups == 1
    }

    /// Whether the input's rows, as they lie in memory, can be multiplied by the weight: the kernel
    /// is 1×1, or covers the whole input.
    #[cfg(feature = "cudnn")]
    fn is_plain_product(&self) -> bool {
        let visits_every_row = self.taps() == 1 && self.input == self.output;
        self.padding == [0; 3] && (visits_every_row || self.kernel == self.input)
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.in_channels == self.groups && self.out_channels == self.groups
    }

    /// The shape of a pass's result. A weight is `[out_channels, kernel.., in_channels / groups]`.
    fn shape(&self, pass: ConvPass) -> Vec<usize> {
        let (first, sides, last) = match pass {
            ConvPass::Output => (self.batch, self.output, self.out_channels),
            ConvPass::InputGrad => (self.batch, self.input, self.in_channels),
            ConvPass::WeightGrad => (
                self.out_channels,
                self.kernel,
                self.in_channels / self.groups,
            ),
        };
        [&[first], &sides[..self.rank], &[last]].concat()
    }

    /// Computes one pass from dense tensors of one dtype, in the order that [`ConvPass`] gives.
    pub fn run(&self, pass: ConvPass, first: &Tensor, second: &Tensor) -> Result<Tensor> {
        let shape = self.shape(pass);
        let dtype = first.dtype();
        let device = first.device();
        if self.batch == 0 {
            return Tensor::zeros(shape, dtype, device);
        }
        #[cfg(feature = "cudnn")]
        if let Device::Cuda(gpu) = device
            && self.suits_cudnn()
            && let Some(result) =
                cudnn::convolve(&Gpu::new(gpu), self, pass, [first, second], &shape)?
        {
            return Ok(result);
        }
        let first = operand(first)?;
        let second = operand(second)?;
        let result = if self.is_depthwise() {
            self.depthwise(pass, &first, &second)?
        } else if self.is_pointwise() {
            self.pointwise(pass, &first, &second)?
        } else if device.is_cpu() && winograd::suits(self) {
            let result = empty(shape.as_slice(), DType::F32, device)?;
            winograd::convolve(self, pass, &first, &second, &result)?;
            result
        } else {
            match pass {
                ConvPass::Output => self.output(&first, &second)?,
                ConvPass::InputGrad => self.input_grad(&first, &second)?,
                ConvPass::WeightGrad => self.weight_grad(&first, &second)?,
            }
        };
        narrowed(result, dtype)?.reshape(shape)
    }

    /// Whether to ask cuDNN. Its kernels are slower than ours for an image's few channels, and for
    /// depthwise convolutions of volumes.
    #[cfg(feature = "cudnn")]
    fn suits_cudnn(&self) -> bool {
        // A transposed convolution's output padding may give sides that cuDNN takes for a mistake.
        let is_usual = |axis: usize| {
            let span = (self.kernel[axis] - 1) * self.dilation[axis] + 1;
            let padded = self.input[axis] + 2 * self.padding[axis];
            (padded - span) / self.stride[axis] + 1 == self.output[axis]
        };
        if !(0..3).all(is_usual) {
            return false;
        }
        // cuDNN passes a convolution that is a plain product on to cuBLASLt, where we cannot keep
        // it from an algorithm that loses terms.
        if self.is_plain_product() {
            return false;
        }
        if self.is_depthwise() {
            self.rank < 3
        } else {
            self.in_channels > 4
        }
    }

    fn pointwise(&self, pass: ConvPass, first: &Tensor, second: &Tensor) -> Result<Tensor> {
        let rows = self.input_rows();
        let ins = self.in_channels;
        let outs = self.out_channels;
        let (a, b) = match pass {
            ConvPass::Output => (
                first.reshape((rows, ins))?,
                second.reshape((outs, ins))?.t()?,
            ),
            ConvPass::InputGrad => (first.reshape((rows, outs))?, second.reshape((outs, ins))?),
            ConvPass::WeightGrad => (
                second.reshape((rows, outs))?.t()?,
                first.reshape((rows, ins))?,
            ),
        };
        product(&a, &b, None, first.dtype())
    }

    /// The depthwise kernels take the weight as `[taps, channels]`, so that its channels are last
    /// too.
    fn depthwise(&self, pass: ConvPass, first: &Tensor, second: &Tensor) -> Result<Tensor> {
        let taps = self.taps();
        let channels = self.groups;
        let device = first.device();
        let result = empty(self.shape(pass), first.dtype(), device)?;
        if pass == ConvPass::WeightGrad {
            on_device!(device, depthwise_weight_grad(self, first, second, &result))?;
            return transpose(&result, [1, taps, channels], &(channels, taps).into());
        }
        let weight = transpose(second, [1, channels, taps], &(taps, channels).into())?;
        on_device!(device, depthwise(self, pass, first, &weight, &result))?;
        Ok(result)
    }

    /// The runs of outputs that are unfolded together, and a buffer for the longest run's matrix.
    fn parts(&self, dtype: DType, device: &Device) -> Result<(Vec<Range<usize>>, Tensor)> {
        // On the CPU a part stays in the cache between its unfolding and its product.
        let bytes: usize = if device.is_cpu() { 4 << 20 } else { 128 << 20 };
        let rows = self.output_rows();
        let row_len = self.groups * self.width();
        let max_rows = (bytes / (row_len * dtype.size_in_bytes())).max(512);
        let parts = rows.div_ceil(max_rows);
        let len = rows.div_ceil(parts).next_multiple_of(8).min(rows);
        let runs = (0..rows)
            .step_by(len)
            .map(|start| start..rows.min(start + len))
            .collect();
        Ok((runs, empty(len * row_len, dtype, device)?))
    }

    /// The start of `buffer` as an unfolded matrix `[groups, rows, width]`.
    fn columns_in(&self, buffer: &Tensor, rows: usize) -> Result<Tensor> {
        buffer
            .narrow(0, 0, self.groups * rows * self.width())?
            .reshape((self.groups, rows, self.width()))
    }

    /// The view `[groups, rows, channels of a group]` of some outputs, or of their gradients.
    fn by_group(&self, outputs: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let group_size = self.out_channels / self.groups;
        let split = outputs.reshape((self.output_rows(), self.groups, group_size))?;
        split.narrow(0, rows.start, rows.len())?.transpose(0, 1)
    }

    /// The weight as `[groups, output channels of a group, width]`, padded as the unfolded matrix
    /// is.
    fn padded(&self, weight: &Tensor) -> Result<Tensor> {
        let shape = (self.groups, self.out_channels / self.groups, self.width());
        if self.width() == self.depth() {
            return weight.reshape(shape);
        }
        let weight = weight.flatten_from(1)?;
        let padded = Tensor::zeros(shape, weight.dtype(), weight.device())?;
        copy_columns(
            Columns::at(&weight, 0),
            Columns::at(&padded, 0),
            self.depth(),
        )?;
        Ok(padded)
    }

    fn output(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let y = empty(self.shape(ConvPass::Output), x.dtype(), x.device())?;
        let weight = self.padded(weight)?.t()?;
        let (parts, buffer) = self.parts(x.dtype(), x.device())?;
        for rows in parts {
            let columns = self.columns_in(&buffer, rows.len())?;
            on_device!(x.device(), unfold(self, x, &rows, &columns))?;
            multiply(&columns, &weight, &self.by_group(&y, &rows)?, false)?;
        }
        Ok(y)
    }

    fn input_grad(&self, dy: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let dx = Tensor::zeros(self.shape(ConvPass::InputGrad), DType::F32, dy.device())?;
        let weight = self.padded(weight)?;
        let (parts, buffer) = self.parts(DType::F32, dy.device())?;
        for rows in parts {
            let columns = self.columns_in(&buffer, rows.len())?;
            multiply(&self.by_group(dy, &rows)?, &weight, &columns, false)?;
            let inputs = self.inputs_of(&rows);
            if !inputs.is_empty() {
                on_device!(dy.device(), fold(self, &columns, &rows, &inputs, &dx))?;
            }
        }
        Ok(dx)
    }

    /// A run of the input's rows that includes all that these outputs read. It is made of whole
    /// planes across the first spatial axis.
    fn inputs_of(&self, outputs: &Range<usize>) -> Range<usize> {
        // The first row of the plane that lies `offset` past the corner of an output's window.
        let plane_start = |output: usize, offset: usize| {
            let output_plane = output / (self.output[1] * self.output[2]);
            let sample = output_plane / self.output[0];
            let corner = output_plane % self.output[0] * self.stride[0];
            let plane = (corner + offset)
                .saturating_sub(self.padding[0])
                .min(self.input[0]);
            (sample * self.input[0] + plane) * self.input[1] * self.input[2]
        };
        let span = (self.kernel[0] - 1) * self.dilation[0] + 1;
        plane_start(outputs.start, 0)..plane_start(outputs.end - 1, span)
    }

    fn weight_grad(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let shape = (self.groups, self.out_channels / self.groups, self.width());
        let sums = empty(shape, DType::F32, x.device())?;
        let (parts, buffer) = self.parts(x.dtype(), x.device())?;
        for rows in parts {
            let columns = self.columns_in(&buffer, rows.len())?;
            let dy = self.by_group(dy, &rows)?.t()?;
            on_device!(x.device(), unfold(self, x, &rows, &columns))?;
            multiply(&dy, &columns, &sums, rows.start > 0)?;
        }
        if self.width() == self.depth() {
            return Ok(sums);
        }
        let grad = empty((self.out_channels, self.depth()), DType::F32, x.device())?;
        copy_columns(Columns::at(&sums, 0), Columns::at(&grad, 0), self.depth())?;
        Ok(grad)
    }
}
