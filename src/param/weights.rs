//! The variables of one model's weights, and what autograd keeps for them all.
//!
//! Under `loss.backward()`, candle's graph must lead to each variable that gets a gradient. Building
//! those paths anew in every pass would cost the host more than the ops do, so they are kept here.

use candle_core::{Result, Tensor, TensorId};
use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The weights of one model. Each of them holds a clone.
#[derive(Clone, Default)]
pub struct Weights(Arc<Mutex<Members>>);

#[derive(Default)]
struct Members {
    variables: HashMap<TensorId, Tensor>,
    /// It stands for all variables but those in `added`.
    token: Option<Arc<dyn Any + Send + Sync>>,
    added: Vec<Tensor>,
}

impl Weights {
    fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, variable: &Tensor) {
        let mut members = self.lock();
        members.variables.insert(variable.id(), variable.clone());
        if members.token.is_some() {
            members.added.push(variable.clone());
        }
    }

    /// It also drops the token, which would keep the variable's memory alive.
    pub(super) fn remove(&self, variable: &Tensor) {
        let mut members = self.lock();
        members.variables.remove(&variable.id());
        members.token = None;
        members.added.clear();
    }

    /// The token that stands for all the variables. If there is none yet, `join` makes it of any
    /// earlier token and the variables that that one lacks.
    pub fn token<T: Any + Send + Sync>(
        &self,
        join: impl FnOnce(Option<Arc<T>>, Vec<&Tensor>) -> Result<Arc<T>>,
    ) -> Result<Arc<T>> {
        let mut members = self.lock();
        let earlier = members
            .token
            .clone()
            .and_then(|token| token.downcast().ok());
        let token = match earlier {
            Some(token) if members.added.is_empty() => return Ok(token),
            Some(token) => join(Some(token), members.added.iter().collect())?,
            None => join(None, members.variables.values().collect())?,
        };
        members.token = Some(token.clone());
        members.added.clear();
        Ok(token)
    }
}
