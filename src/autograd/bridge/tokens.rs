//! The tokens, each of which stands for a set of variables in candle's graph.
//!
//! A set may have further variables, which then get no gradient. So one lasting token serves for all
//! weights of a `MixedVarMap`, and the ops of its model make none.

use super::run::Mailbox;
use super::token_op::{MAX_ARGUMENTS, TokenOp};
use crate::autograd::engine::Node;
use crate::param::Parameter;
use crate::state::version::serial;
use candle_core::{Result, Tensor};
use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

/// candle walks and drops tokens by recursion, so a chain that gets this long is rebuilt as a tree.
const MAX_DEPTH: usize = 128;

/// A rebuild keeps tokens up to this depth whole. Going down to every variable each time would take
/// time that is quadratic in a model's depth.
const KEPT_DEPTH: usize = MAX_DEPTH / 2;

pub struct Token {
    pub tensor: Tensor,
    pub mailbox: Arc<Mailbox>,
    /// The tokens that it joins. An inlet's token has none.
    parts: Vec<Arc<Token>>,
    depth: usize,
    /// The time of the oldest variable in the set.
    oldest: usize,
}

fn stored(node: &Node) -> Option<Arc<Token>> {
    node.token.get()?.clone().downcast().ok()
}

/// The token of the variables behind a node. It also makes those of the nodes before it that have none.
pub fn token_of(root: &Node) -> Result<Arc<Token>> {
    let mut to_make = vec![root];
    loop {
        if let Some(token) = stored(root) {
            return Ok(token);
        }
        let Some(node) = to_make.pop().filter(|node| node.token.get().is_none()) else {
            continue;
        };
        let mut missing = node
            .producers()
            .filter(|input| input.token.get().is_none())
            .peekable();
        if missing.peek().is_some() {
            to_make.push(node);
            to_make.extend(missing.map(Arc::as_ref));
            continue;
        }
        let token = match node.as_variable() {
            Some(variable) => token_of_variable(variable)?,
            None => union(node.producers().filter_map(|input| stored(input)).collect())?,
        };
        // If another thread was quicker, its token stands.
        node.token.get_or_init(|| token);
    }
}

fn token_of_variable(variable: &Tensor) -> Result<Arc<Token>> {
    let parameter = Parameter::in_a_map(variable.id());
    let Some(weights) = parameter.as_ref().and_then(|own| own.weights.as_ref()) else {
        return inlet(&[variable]);
    };
    weights.token(|earlier, mut variables| {
        variables.sort_by_key(|variable| Reverse(serial(variable.id())));
        let mut tokens = Vec::from_iter(earlier);
        for group in variables.chunks(MAX_ARGUMENTS) {
            tokens.push(inlet(group)?);
        }
        union(tokens)
    })
}

/// The token of a few variables, of which the newest comes first.
fn inlet(variables: &[&Tensor]) -> Result<Arc<Token>> {
    let mailbox = Arc::<Mailbox>::default();
    let times = variables.iter().map(|variable| serial(variable.id()));
    Ok(Arc::new(Token {
        tensor: TokenOp::inlet(&mailbox).apply(variables)?,
        mailbox,
        parts: Vec::new(),
        depth: 0,
        oldest: times.min().unwrap_or(0),
    }))
}

/// One token for all the variables of these.
fn union(mut tokens: Vec<Arc<Token>>) -> Result<Arc<Token>> {
    if tokens.iter().all(|token| Arc::ptr_eq(token, &tokens[0])) {
        return Ok(tokens.remove(0));
    }
    let mut seen = HashSet::new();
    tokens.retain(|token| seen.insert(token.tensor.id()));
    if tokens.iter().any(|token| token.depth >= MAX_DEPTH) {
        tokens = shallow_parts_of(&tokens);
    }
    // candle goes to an op's last argument first. So the oldest variable's inlet runs most of the
    // graph in one sweep, and the newest variable, which is a loss scale's marker, comes last.
    tokens.sort_by_key(|token| Reverse(token.oldest));
    while tokens.len() > 1 {
        tokens = tokens
            .chunks(MAX_ARGUMENTS)
            .map(link)
            .collect::<Result<_>>()?;
    }
    Ok(tokens.remove(0))
}

/// Tokens no deeper than [`KEPT_DEPTH`] that together have the variables of these.
fn shallow_parts_of(tokens: &[Arc<Token>]) -> Vec<Arc<Token>> {
    let mut shallow = Vec::new();
    let mut seen = HashSet::new();
    let mut to_visit = Vec::from_iter(tokens);
    while let Some(token) = to_visit.pop() {
        if !seen.insert(token.tensor.id()) {
            continue;
        }
        if token.depth <= KEPT_DEPTH {
            shallow.push(token.clone());
        } else {
            to_visit.extend(&token.parts);
        }
    }
    shallow
}

/// Joins a few tokens.
fn link(parts: &[Arc<Token>]) -> Result<Arc<Token>> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let mailbox = Arc::<Mailbox>::default();
    let targets = parts.iter().map(|part| part.mailbox.clone()).collect();
    let tensors = Vec::from_iter(parts.iter().map(|part| &part.tensor));
    Ok(Arc::new(Token {
        tensor: TokenOp::link(&mailbox, targets).apply(&tensors)?,
        mailbox,
        parts: parts.to_vec(),
        depth: 1 + parts.iter().map(|part| part.depth).max().unwrap_or(0),
        oldest: parts.iter().map(|part| part.oldest).min().unwrap_or(0),
    }))
}
