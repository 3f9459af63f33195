import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Accepts an MSK IAM token of the access key AKIAALLOWED for eu-west-1. It does not verify the signature. */
public class IamTokenValidator implements AuthenticateCallbackHandler {
    private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    @Override
    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        for (Callback callback : callbacks) {
            if (!(callback instanceof OAuthBearerValidatorCallback validation)) {
                throw new UnsupportedCallbackException(callback);
            }
            String url = new String(Base64.getUrlDecoder().decode(validation.tokenValue()), StandardCharsets.UTF_8);
            if (url.contains("Action=kafka-cluster%3AConnect")
                    && url.matches(".*X-Amz-Credential=AKIAALLOWED%2F\\d{8}%2Feu-west-1%2Fkafka-cluster%2F.*")) {
                long nowMs = System.currentTimeMillis();
                validation.token(new Token(validation.tokenValue(), Set.of(), nowMs + 900_000, "allowed", nowMs));
            } else {
                validation.error("invalid_token", null, null);
            }
        }
    }

    @Override
    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    @Override
    public void close() {}
}
