//! Opens the chosen device, and says whether work fits in it.

use crate::failure::{Result, refuse};
use crate::terminal::report::{bytes, notice};
use ferroflash::Device;
use serde_json::{Value, json};
use std::str::FromStr;

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    Auto,
    Cuda(u32),
    Emulator,
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "emulator" => Ok(Self::Emulator),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("expected auto, cuda, cuda:N or emulator")
            }
        }
    }
}

impl DeviceChoice {
    pub fn open(self) -> Result<Device> {
        let device = match self {
            Self::Auto => Device::auto()?,
            Self::Cuda(ordinal) => Device::cuda(ordinal)?,
            Self::Emulator => Device::emulator(),
        };
        if let Some(reason) = device.fallback_reason() {
            notice(format_args!("note: using the CPU emulator, as there is no GPU to use ({reason})"));
        }
        Ok(device)
    }
}

pub fn describe(device: &Device) -> Value {
    json!({ "name": device.name(), "emulator": device.is_emulator() })
}

/// Refuses work whose tensors do not fit, both on the device and as a copy on the host.
pub fn require_room(device: &Device, tensor_bytes: f64) -> Result<()> {
    if device.is_emulator() {
        return require_host_room(2.0 * tensor_bytes);
    }
    require_free(device, tensor_bytes)?;
    require_host_room(tensor_bytes)
}

pub fn require_host_room(needed: f64) -> Result<()> {
    require_free(&Device::emulator(), needed)
}

pub fn require_free(device: &Device, needed: f64) -> Result<()> {
    let place = if device.is_emulator() { "host" } else { "GPU" };
    match device.free_memory()? {
        Some(free) if needed > free as f64 => {
            refuse!("the tensors need {} of {place} memory, and only {} is free", bytes(needed), bytes(free as f64))
        }
        _ => Ok(()),
    }
}
