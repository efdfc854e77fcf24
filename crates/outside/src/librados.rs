//! A safe face on the few calls of librados that Varve uses. The library is loaded when first needed.
//!
//! Invariant: an asynchronous request owns its buffer and its context until its callback has run.
//! Errors are positive `errno` values.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};
use tokio::sync::oneshot;

const LIBRARY: &str = "librados.so.2";
/// Names another copy of the library.
const LIBRARY_VARIABLE: &str = "VARVE_LIBRADOS";
const CREATE_IDEMPOTENT: c_int = 0;
const CMPXATTR_OP_EQ: u8 = 1;

type Handle = *mut c_void;
type Text = *const c_char;
pub type Outcome<T> = Result<T, c_int>;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn open(path: std::ffi::OsString) -> Result<Self, libloading::Error> {
                // SAFETY: librados only sets itself up when it is loaded. It is never unloaded, and the
                // signatures are those of `rados/librados.h`.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(&path)?));
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}

functions! {
    rados_create2(*mut Handle, Text, Text, u64) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_mon_command(Handle, *const Text, usize, Text, usize, *mut *mut c_char, *mut usize, *mut *mut c_char, *mut usize) -> c_int;
    rados_buffer_free(*mut c_char);
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_destroy(Handle);
    rados_ioctx_set_namespace(Handle, Text);
    rados_ioctx_pool_requires_alignment2(Handle, *mut c_int) -> c_int;
    rados_set_pool_full_try(Handle);
    rados_aio_create_completion2(*mut c_void, unsafe extern "C" fn(Handle, *mut c_void), *mut Handle) -> c_int;
    rados_aio_get_return_value(Handle) -> c_int;
    rados_aio_release(Handle);
    rados_aio_read(Handle, Text, Handle, *mut c_char, usize, u64) -> c_int;
    rados_aio_write_op_operate(Handle, Handle, Handle, Text, *mut libc::time_t, c_int) -> c_int;
    rados_create_write_op() -> Handle;
    rados_release_write_op(Handle);
    rados_write_op_create(Handle, c_int, Text);
    rados_write_op_assert_exists(Handle);
    rados_write_op_cmpxattr(Handle, Text, u8, Text, usize);
    rados_write_op_setxattr(Handle, Text, Text, usize);
    rados_write_op_write(Handle, Text, usize, u64);
    rados_write_op_remove(Handle);
    rados_nobjects_list_open(Handle, *mut Handle) -> c_int;
    rados_nobjects_list_next(Handle, *mut Text, *mut Text, *mut Text) -> c_int;
    rados_nobjects_list_close(Handle);
}

impl Library {
    /// A failure is not remembered, so the library can be installed while the node runs.
    pub fn load() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library =
            Self::open(std::env::var_os(LIBRARY_VARIABLE).unwrap_or(LIBRARY.into())).map_err(|error| {
                let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                format!("Ceph's client library cannot be loaded ({cause}); install the package librados2")
            })?;
        Ok(LOADED.get_or_init(|| library))
    }
}

fn checked(status: c_int) -> Outcome<usize> {
    usize::try_from(status).map_err(|_| -status)
}

fn text(text: &str) -> Outcome<CString> {
    CString::new(text).map_err(|_| libc::EINVAL)
}

/// A handle of librados, which any thread may use.
#[derive(Clone, Copy)]
struct Shared(Handle);

// SAFETY: librados locks its cluster handles and contexts itself.
unsafe impl Send for Shared {}
// SAFETY: as above. A context's namespace, which is not locked, is set before it is shared.
unsafe impl Sync for Shared {}

/// Every call blocks.
pub struct Cluster {
    library: &'static Library,
    handle: Shared,
}

impl Cluster {
    pub fn new(library: &'static Library, client: &str) -> Outcome<Self> {
        let (client, mut handle) = (text(client)?, null_mut());
        // SAFETY: the strings outlive the call.
        checked(unsafe { (library.rados_create2)(&mut handle, c"ceph".as_ptr(), client.as_ptr(), 0) })?;
        Ok(Self { library, handle: Shared(handle) })
    }

    pub fn read_conf(&self, path: &str) -> Outcome<()> {
        // SAFETY: the handle is open, and the string outlives the call.
        checked(unsafe { (self.library.rados_conf_read_file)(self.handle.0, text(path)?.as_ptr()) }).map(drop)
    }

    pub fn set(&self, option: &CStr, value: &str) -> Outcome<()> {
        // SAFETY: the handle is open, and the strings outlive the call.
        checked(unsafe {
            (self.library.rados_conf_set)(self.handle.0, option.as_ptr(), text(value)?.as_ptr())
        })
        .map(drop)
    }

    pub fn connect(self) -> Outcome<Arc<Connected>> {
        // SAFETY: the handle is open.
        checked(unsafe { (self.library.rados_connect)(self.handle.0) })?;
        Ok(Arc::new(Connected(self)))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Shutting down joins librados's threads, and this may be one of them.
        let (library, handle) = (self.library, self.handle);
        // SAFETY: every context holds the cluster, so none is left.
        let shut_down = move || unsafe { (library.rados_shutdown)({ handle }.0) };
        drop(std::thread::Builder::new().spawn(shut_down));
    }
}

pub struct Connected(Cluster);

impl Connected {
    /// Puts a command in JSON to the monitors. Blocks.
    pub fn command(&self, json: &CStr) -> Outcome<Vec<u8>> {
        let (Cluster { library, handle }, mut answer, mut length) = (&self.0, null_mut(), 0);
        // SAFETY: the handle is connected. The answer is ours until it is freed, and has that length.
        unsafe {
            let status = (library.rados_mon_command)(
                handle.0,
                &json.as_ptr(),
                1,
                null(),
                0,
                &mut answer,
                &mut length,
                null_mut(),
                null_mut(),
            );
            let bytes = if answer.is_null() {
                vec![]
            } else {
                std::slice::from_raw_parts(answer.cast(), length).to_vec()
            };
            (library.rados_buffer_free)(answer);
            checked(status).map(|_| bytes)
        }
    }

    /// Blocks until the cluster's map has arrived.
    pub fn context(self: &Arc<Self>, pool: &str, namespace: &str) -> Outcome<Arc<Context>> {
        let (library, pool, namespace, mut handle) =
            (self.0.library, text(pool)?, text(namespace)?, null_mut());
        // SAFETY: the handle is connected, the strings outlive the calls, and the context is not yet shared.
        unsafe {
            checked((library.rados_ioctx_create)(self.0.handle.0, pool.as_ptr(), &mut handle))?;
            (library.rados_ioctx_set_namespace)(handle, namespace.as_ptr());
            // A full pool then refuses writes rather than holding them, and still takes deletes.
            (library.rados_set_pool_full_try)(handle);
        }
        Ok(Arc::new(Context { library, handle: Shared(handle), _cluster: self.clone() }))
    }
}

/// One namespace of one pool.
pub struct Context {
    library: &'static Library,
    handle: Shared,
    _cluster: Arc<Connected>,
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every request holds its context, so none is under way.
        unsafe { (self.library.rados_ioctx_destroy)(self.handle.0) }
    }
}

/// The steps of one atomic change to an object.
pub enum Step {
    Create,
    AssertExists,
    /// Otherwise the change fails with `ECANCELED`.
    AssertAttribute(&'static CStr, String),
    SetAttribute(&'static CStr, String),
    Write(u64, bytes::Bytes),
    Remove,
}

struct Request {
    context: Arc<Context>,
    buffer: Vec<u8>,
    /// Null for a read.
    operation: Handle,
    reply: oneshot::Sender<Outcome<Vec<u8>>>,
}

impl Request {
    /// # Safety
    /// librados must have finished with the request, and have filled the buffer as far as `status` says.
    unsafe fn finish(mut self, completion: Handle, status: c_int) {
        let library = self.context.library;
        // SAFETY: the caller's promise.
        unsafe {
            (library.rados_aio_release)(completion);
            match self.operation.is_null() {
                true => self.buffer.set_len(checked(status).unwrap_or(0).min(self.buffer.capacity())),
                false => (library.rados_release_write_op)(self.operation),
            }
        }
        // Its sender may have stopped waiting.
        let _ = self.reply.send(checked(status).map(|_| self.buffer));
    }
}

unsafe extern "C" fn complete(completion: Handle, request: *mut c_void) {
    // SAFETY: librados calls this once, with the pointer that `submit` gave up.
    unsafe {
        let request = Box::from_raw(request.cast::<Request>());
        let status = (request.context.library.rados_aio_get_return_value)(completion);
        request.finish(completion, status);
    }
}

pub type Reply = oneshot::Receiver<Outcome<Vec<u8>>>;

impl Context {
    /// `start` is given the completion and the buffer. If it fails, no callback comes.
    fn submit(
        self: &Arc<Self>,
        mut buffer: Vec<u8>,
        operation: Handle,
        start: impl FnOnce(Handle, *mut c_char) -> c_int,
    ) -> Reply {
        let ((reply, outcome), target, mut completion) =
            (oneshot::channel(), buffer.as_mut_ptr().cast(), null_mut());
        let request = Box::into_raw(Box::new(Request { context: self.clone(), buffer, operation, reply }));
        // SAFETY: the request is librados's from a successful start until `complete`, and otherwise still ours.
        unsafe {
            assert_eq!(
                (self.library.rados_aio_create_completion2)(request.cast(), complete, &mut completion),
                0
            );
            let status = start(completion, target);
            if status < 0 {
                Box::from_raw(request).finish(completion, status);
            }
        }
        outcome
    }

    pub fn read(self: &Arc<Self>, name: &CStr, offset_bytes: u64, length_bytes: usize) -> Reply {
        assert!(length_bytes > 0, "to librados that would mean the whole object");
        // SAFETY: the name is copied, and the buffer has this capacity and lives until the callback.
        let start = |completion, buffer| unsafe {
            (self.library.rados_aio_read)(
                self.handle.0,
                name.as_ptr(),
                completion,
                buffer,
                length_bytes,
                offset_bytes,
            )
        };
        self.submit(Vec::with_capacity(length_bytes), null_mut(), start)
    }

    /// The reply comes when every replica has the change durably.
    pub fn change(self: &Arc<Self>, name: &CStr, steps: &[Step]) -> Reply {
        let library = self.library;
        // SAFETY: each call copies the bytes that it is given, and the operation is used once.
        unsafe {
            let operation = (library.rados_create_write_op)();
            assert!(!operation.is_null(), "out of memory");
            for step in steps {
                match step {
                    Step::Create => (library.rados_write_op_create)(operation, CREATE_IDEMPOTENT, null()),
                    Step::AssertExists => (library.rados_write_op_assert_exists)(operation),
                    Step::AssertAttribute(key, value) => (library.rados_write_op_cmpxattr)(
                        operation,
                        key.as_ptr(),
                        CMPXATTR_OP_EQ,
                        value.as_ptr().cast(),
                        value.len(),
                    ),
                    Step::SetAttribute(key, value) => (library.rados_write_op_setxattr)(
                        operation,
                        key.as_ptr(),
                        value.as_ptr().cast(),
                        value.len(),
                    ),
                    Step::Write(offset, data) => {
                        (library.rados_write_op_write)(operation, data.as_ptr().cast(), data.len(), *offset)
                    }
                    Step::Remove => (library.rados_write_op_remove)(operation),
                }
            }
            self.submit(Vec::new(), operation, |completion, _| {
                (library.rados_aio_write_op_operate)(
                    operation,
                    self.handle.0,
                    completion,
                    name.as_ptr(),
                    null_mut(),
                    0,
                )
            })
        }
    }

    /// Whether the pool takes only appends of whole stripes. Blocks.
    pub fn needs_alignment(&self) -> Outcome<bool> {
        let mut needs = 0;
        // SAFETY: the context is open.
        checked(unsafe { (self.library.rados_ioctx_pool_requires_alignment2)(self.handle.0, &mut needs) })?;
        Ok(needs != 0)
    }

    /// Blocks while the OSDs go through the whole pool.
    pub fn list(&self) -> Outcome<Vec<String>> {
        let (library, mut listing, mut name, mut names) = (self.library, null_mut(), null(), Vec::new());
        // SAFETY: a name is a C string that is valid until the next call, and the listing is closed once.
        unsafe {
            checked((library.rados_nobjects_list_open)(self.handle.0, &mut listing))?;
            let end = loop {
                match checked((library.rados_nobjects_list_next)(listing, &mut name, null_mut(), null_mut()))
                {
                    Ok(_) => names.push(CStr::from_ptr(name).to_string_lossy().into_owned()),
                    Err(end) => break end,
                }
            };
            (library.rados_nobjects_list_close)(listing);
            if end == libc::ENOENT { Ok(names) } else { Err(end) }
        }
    }
}
