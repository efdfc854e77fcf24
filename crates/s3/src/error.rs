//! Errors, under the codes and statuses that AWS gives them.

use std::borrow::Cow;
use varve_bucket::Fault;
use varve_io::ErrorKind;
use varve_web::BodyError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A variant's name is its name on the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    AccessControlListNotSupported,
    AccessDenied,
    AccessForbidden,
    AuthorizationHeaderMalformed,
    AuthorizationQueryParametersError,
    BadDigest,
    BadRequest,
    BucketAlreadyExists,
    BucketAlreadyOwnedByYou,
    BucketNotEmpty,
    EntityTooLarge,
    EntityTooSmall,
    IllegalLocationConstraintException,
    IllegalVersioningConfigurationException,
    IncompleteBody,
    InsufficientStorage,
    InternalError,
    InvalidAccessKeyId,
    InvalidArgument,
    InvalidBucketAclWithObjectOwnership,
    InvalidBucketName,
    InvalidBucketState,
    InvalidDigest,
    InvalidEncryptionAlgorithmError,
    InvalidPart,
    InvalidPartNumber,
    InvalidPartOrder,
    InvalidPolicyDocument,
    InvalidRange,
    InvalidRequest,
    InvalidRetentionPeriod,
    InvalidTag,
    InvalidToken,
    InvalidURI,
    KeyTooLongError,
    MalformedACLError,
    MalformedPOSTRequest,
    MalformedPolicy,
    MalformedTrailerError,
    MalformedXML,
    MaxMessageLengthExceeded,
    MaxPostPreDataLengthExceededError,
    MetadataTooLarge,
    MethodNotAllowed,
    MissingContentLength,
    NoSuchBucket,
    NoSuchBucketPolicy,
    NoSuchCORSConfiguration,
    NoSuchKey,
    NoSuchLifecycleConfiguration,
    NoSuchObjectLockConfiguration,
    NoSuchPublicAccessBlockConfiguration,
    NoSuchTagSet,
    NoSuchUpload,
    NoSuchVersion,
    NotImplemented,
    ObjectLockConfigurationNotFoundError,
    OperationAborted,
    OwnershipControlsNotFoundError,
    PreconditionFailed,
    QuotaExceeded,
    RequestTimeTooSkewed,
    RequestTimeout,
    ServerSideEncryptionConfigurationNotFoundError,
    ServiceUnavailable,
    SignatureDoesNotMatch,
    UnresolvableGrantByEmailAddress,
    XAmzContentSHA256Mismatch,
}

impl Code {
    pub fn status(self) -> u16 {
        use Code::*;
        match self {
            AccessDenied
            | AccessForbidden
            | InvalidAccessKeyId
            | RequestTimeTooSkewed
            | SignatureDoesNotMatch => 403,
            NoSuchBucket
            | NoSuchBucketPolicy
            | NoSuchCORSConfiguration
            | NoSuchKey
            | NoSuchLifecycleConfiguration
            | NoSuchObjectLockConfiguration
            | NoSuchPublicAccessBlockConfiguration
            | NoSuchTagSet
            | NoSuchUpload
            | NoSuchVersion
            | ObjectLockConfigurationNotFoundError
            | OwnershipControlsNotFoundError
            | ServerSideEncryptionConfigurationNotFoundError => 404,
            QuotaExceeded => 403,
            MethodNotAllowed => 405,
            BucketAlreadyExists
            | BucketAlreadyOwnedByYou
            | BucketNotEmpty
            | InvalidBucketState
            | OperationAborted => 409,
            MissingContentLength => 411,
            PreconditionFailed => 412,
            InvalidPartNumber | InvalidRange => 416,
            InternalError => 500,
            NotImplemented => 501,
            ServiceUnavailable => 503,
            InsufficientStorage => 507,
            _ => 400,
        }
    }

    pub fn because(self, message: impl Into<Cow<'static, str>>) -> Error {
        Error { code: self, message: message.into(), headers: Vec::new() }
    }

    pub fn fail<T>(self, message: impl Into<Cow<'static, str>>) -> Result<T> {
        Err(self.because(message))
    }
}

#[derive(Debug)]
pub struct Error {
    pub code: Code,
    pub message: Cow<'static, str>,
    pub headers: Vec<(&'static str, String)>,
}

impl Error {
    pub fn with(mut self, header: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((header, value.into()));
        self
    }
}

pub fn denied() -> Error {
    Code::AccessDenied.because("Access Denied")
}

pub fn unsupported(what: &str) -> Error {
    Code::NotImplemented.because(format!("{what} is not supported."))
}

impl From<varve_io::Error> for Error {
    fn from(error: varve_io::Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Code::InvalidRequest,
            ErrorKind::OverQuota => Code::QuotaExceeded,
            ErrorKind::NoSpace => Code::InsufficientStorage,
            ErrorKind::ReadOnly => Code::AccessDenied,
            ErrorKind::Unavailable | ErrorKind::Conflict | ErrorKind::NotFound => Code::ServiceUnavailable,
            ErrorKind::Damaged => Code::InternalError,
        };
        code.because(error.message)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::NoBucket => Code::NoSuchBucket.because("The specified bucket does not exist"),
            Fault::NameTaken => {
                Code::BucketAlreadyExists.because("The name is taken. All tenants share one namespace.")
            }
            Fault::NotEmpty => Code::BucketNotEmpty.because("The bucket has objects, versions or snapshots."),
            Fault::NoObject => Code::NoSuchKey.because("The specified key does not exist."),
            Fault::NoVersion => Code::NoSuchVersion.because("The specified version does not exist."),
            Fault::Marker { version, .. } => Self::from(Fault::NoObject)
                .with("x-amz-delete-marker", "true")
                .with("x-amz-version-id", version.to_string()),
            Fault::NoUpload => Code::NoSuchUpload
                .because("The upload does not exist. It may have been aborted or completed."),
            Fault::BadPart => {
                Code::InvalidPart.because("A part is missing, or its ETag or checksum is not the one given.")
            }
            Fault::Precondition => {
                Code::PreconditionFailed.because("At least one of the preconditions did not hold.")
            }
            Fault::Locked => {
                Code::AccessDenied.because("Access Denied because the object is protected by object lock.")
            }
            Fault::Changed => Code::OperationAborted.because("A conflicting change is under way. Try again."),
            Fault::Storage(error) => error.into(),
        }
    }
}

impl From<BodyError> for Error {
    fn from(error: BodyError) -> Self {
        let code = match error {
            BodyError::Stalled => Code::RequestTimeout,
            BodyError::Incomplete => Code::IncompleteBody,
            BodyError::TooLarge => Code::MaxMessageLengthExceeded,
        };
        code.because(error.to_string())
    }
}
