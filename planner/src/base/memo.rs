//! Results that are each worked out once, by whichever thread asks first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use rayon::prelude::*;

pub struct Memo<K, V>(Mutex<BTreeMap<K, Arc<OnceLock<V>>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: Ord, V: Clone> Memo<K, V> {
    /// Others that ask for the same key wait for `make`, so it must not wait for a pool's threads.
    pub fn get(&self, key: K, make: impl FnOnce() -> V) -> V {
        let cell = Arc::clone(self.0.lock().expect("nothing panics under the lock").entry(key).or_default());
        cell.get_or_init(make).clone()
    }

    /// On all cores, since large results take long to free.
    pub fn clear(&self)
    where
        K: Send,
        V: Send + Sync,
    {
        let all = std::mem::take(&mut *self.0.lock().expect("nothing panics under the lock"));
        all.into_par_iter().for_each(drop);
    }
}
