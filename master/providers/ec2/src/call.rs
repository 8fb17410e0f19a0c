//! One call to EC2: what is tried again, and how a failure is told.

use std::fmt;
use std::time::{Duration, Instant};

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};

/// How long a new ID may be unknown to the rest of EC2.
pub const CONSISTENCY_LAG: Duration = Duration::from_secs(300);
const THROTTLED: [&str; 2] = ["RequestLimitExceeded", "Throttling"];
/// After these, as after no answer at all, the call may have taken effect.
const PASSING_FAULTS: [&str; 4] =
    ["InternalError", "InternalFailure", "ServiceUnavailable", "Unavailable"];
const MOST_UNANSWERED: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Failure {
    action: &'static str,
    pub code: String,
    message: String,
    /// Some attempt got no clear answer.
    pub may_have_acted: bool,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, code, message, .. } = self;
        match code.as_str() {
            "" if message.contains("credential") => write!(
                f,
                "no AWS credentials were found for {action}. The master looks where the AWS CLI does, in the \
                 environment that it was started in; after changing that, run `saltern master stop`"
            ),
            "" => write!(f, "{action} got no answer from EC2: {message}"),
            "UnauthorizedOperation" => {
                write!(f, "the credentials are denied the IAM action ec2:{action}: {message}")
            }
            _ => write!(f, "EC2 answered {action} with {code}: {message}"),
        }
    }
}

impl std::error::Error for Failure {}

pub async fn call<T, E, F>(action: &'static str, send: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, SdkError<E>>>,
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    call_waiting_out(action, &[], send).await
}

/// Also tries again, for as long as EC2 may lag, while the error is one of `codes`.
pub async fn call_waiting_out<T, E, F>(
    action: &'static str,
    codes: &[&str],
    send: impl Fn() -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, SdkError<E>>>,
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    let deadline = Instant::now() + CONSISTENCY_LAG;
    let (mut pause, mut unanswered) = (Duration::from_millis(100), 0);
    loop {
        let error = match Box::pin(send()).await {
            Ok(output) => return Ok(output),
            Err(error) => error,
        };
        let code = error.code().unwrap_or_default().to_owned();
        let message = error
            .message()
            .map(str::to_owned)
            .unwrap_or_else(|| format!("{:#}", anyhow::Error::from(error)));
        let never_sent = code.is_empty() && message.contains("credential");
        let is_unclear = (code.is_empty() && !never_sent) || PASSING_FAULTS.contains(&&*code);
        unanswered += u32::from(is_unclear);
        let is_passing = THROTTLED.contains(&&*code)
            || codes.contains(&&*code)
            || (is_unclear && unanswered < MOST_UNANSWERED);
        if !is_passing || Instant::now() > deadline {
            return Err(Failure { action, code, message, may_have_acted: unanswered > 0 });
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
