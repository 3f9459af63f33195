// MultiLangDaemonConfiguration.resolvedConfiguration is package-private, so this class must be in its package.
package software.amazon.kinesis.multilang.config;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import software.amazon.awssdk.http.Protocol;
import software.amazon.awssdk.http.nio.netty.NettyNioAsyncHttpClient;
import software.amazon.awssdk.services.kinesis.KinesisAsyncClient;
import software.amazon.awssdk.services.kinesis.KinesisAsyncClientBuilder;
import software.amazon.kinesis.coordinator.Scheduler;
import software.amazon.kinesis.leases.KinesisShardDetector;
import software.amazon.kinesis.lifecycle.ConsumerTask;
import software.amazon.kinesis.lifecycle.KinesisConsumerTaskFactory;
import software.amazon.kinesis.lifecycle.ShardConsumerArgument;
import software.amazon.kinesis.lifecycle.TaskResult;
import software.amazon.kinesis.lifecycle.TaskType;
import software.amazon.kinesis.lifecycle.events.InitializationInput;
import software.amazon.kinesis.lifecycle.events.LeaseLostInput;
import software.amazon.kinesis.lifecycle.events.ProcessRecordsInput;
import software.amazon.kinesis.lifecycle.events.ShardEndedInput;
import software.amazon.kinesis.lifecycle.events.ShutdownRequestedInput;
import software.amazon.kinesis.multilang.MultiLangDaemonConfig;
import software.amazon.kinesis.multilang.config.MultiLangDaemonConfiguration.ResolvedConfiguration;
import software.amazon.kinesis.processor.ShardRecordProcessor;
import software.amazon.kinesis.retrieval.AggregatorUtil;
import software.amazon.kinesis.retrieval.KinesisClientRecord;

/**
 * Runs the KCL MultiLangDaemon so that it cannot drop a record. The only argument is the properties file.
 *
 * <p>The stock daemon discards an aggregate that has a hash key outside its range, and the whole batch around a
 * malformed one. After any exception it goes on with the next batch. No property changes this, and the protocol does
 * not tell the record processor. This class replaces the two components responsible through the KCL's configuration.
 *
 * <p>{@code make daemon-jar} compiles it to properties/recorder-daemon.jar.
 */
public final class RecorderDaemon {
    private static final Logger LOG = LoggerFactory.getLogger(RecorderDaemon.class);
    private static final int MAX_CONNECTIONS = 10_000; // the pool opens only as many as are in use at once

    private RecorderDaemon() {}

    static void main(String[] arguments) {
        try {
            String caBundlePath = System.getProperty("vcr.caBundle");
            if (caBundlePath != null) {
                installTrustStore(Path.of(caBundlePath));
            }
            runScheduler(new MultiLangDaemonConfig(arguments[0]));
        } catch (IOException | GeneralSecurityException | RuntimeException | Error error) {
            LOG.error("The daemon failed", error);
        }
        // After a signal this call blocks until the shutdown hook is done. Any other end is a failure.
        System.exit(1);
    }

    /** Trusts only the PEM certificates in {@code caBundlePath}. The JVM needs a key store, written beside it. */
    private static void installTrustStore(Path caBundlePath) throws IOException, GeneralSecurityException {
        KeyStore trustStore = KeyStore.getInstance("JKS"); // unlike PKCS12, it can be read without a password
        trustStore.load(null, null);
        Path trustStorePath = Path.of(caBundlePath + ".jks");
        try (var input = Files.newInputStream(caBundlePath); var output = Files.newOutputStream(trustStorePath)) {
            for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(input)) {
                trustStore.setCertificateEntry("ca-" + trustStore.size(), certificate);
            }
            trustStore.store(output, new char[0]);
        }
        System.setProperty("javax.net.ssl.trustStore", trustStorePath.toString());
    }

    private static void runScheduler(MultiLangDaemonConfig config) {
        var properties = config.getMultiLangDaemonConfiguration();
        var processorFactory = config.getRecordProcessorFactory();
        var resolved =
                properties.resolvedConfiguration(() -> new TrackedProcessor(processorFactory.shardRecordProcessor()));
        resolved.getLifecycleConfig().aggregatorUtil(new PassThroughAggregatorUtil());
        resolved.getLeaseManagementConfig().consumerTaskFactory(new FailStopTaskFactory());
        if (properties.getRetrievalMode() == RetrievalMode.POLLING) {
            pollOverHttp1(properties, resolved);
        }
        Scheduler scheduler = resolved.build();
        long graceMillis = properties.getShutdownGraceMillis();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> shutDown(scheduler, graceMillis)));
        scheduler.run();
    }

    /**
     * Replaces the Kinesis client, whose HTTP/2 only fan-out needs. That client does not negotiate the protocol, so it
     * fails behind a gateway that speaks HTTP/1.1, and it can hang for good when it connects through a proxy.
     */
    @SuppressWarnings("unchecked") // the generic varargs of build
    private static void pollOverHttp1(MultiLangDaemonConfiguration properties, ResolvedConfiguration resolved) {
        var httpClient = NettyNioAsyncHttpClient.builder().protocol(Protocol.HTTP1_1).maxConcurrency(MAX_CONNECTIONS);
        KinesisAsyncClient kinesis = properties.getKinesisClient().build(
                KinesisAsyncClient.class,
                builder -> ((KinesisAsyncClientBuilder) builder).httpClientBuilder(httpClient));
        resolved.getRetrievalConfig().retrievalSpecificConfig(properties.getPollingConfig().build(kinesis, properties));
        var leases = resolved.getLeaseManagementConfig();
        leases.customShardDetectorProvider(stream -> new KinesisShardDetector(
                kinesis,
                stream.streamIdentifier(),
                leases.listShardsBackoffTimeInMillis(),
                leases.maxListShardsRetryAttempts(),
                leases.listShardsCacheAllowedAgeInSeconds(),
                leases.maxCacheMissesBeforeReload(),
                leases.cacheMissWarningModulus(),
                leases.dynamoDbRequestTimeout()));
    }

    private static void shutDown(Scheduler scheduler, long timeoutMillis) {
        try {
            scheduler.startGracefulShutdown().get(timeoutMillis, TimeUnit.MILLISECONDS);
        } catch (InterruptedException | ExecutionException | TimeoutException error) {
            LOG.error("The graceful shutdown did not complete", error);
        }
    }

    /**
     * Delivers aggregates unparsed, for the record processor to de-aggregate.
     *
     * <p>They get the largest sub-sequence number. That marks them as unparsed, permits a checkpoint at any of their
     * user records, and has an aggregate delivered again when the checkpoint is inside it.
     */
    private static final class PassThroughAggregatorUtil extends AggregatorUtil {
        private static final int MAGIC = ByteBuffer.wrap(AGGREGATED_RECORD_MAGIC).getInt();

        @Override
        public List<KinesisClientRecord> deaggregate(List<KinesisClientRecord> records) {
            // The caller removes the records before the checkpoint, so the list must be mutable.
            var marked = new ArrayList<>(records);
            marked.replaceAll(PassThroughAggregatorUtil::markAggregate);
            return marked;
        }

        @Override
        public List<KinesisClientRecord> deaggregate(List<KinesisClientRecord> records, String start, String end) {
            return deaggregate(records);
        }

        private static KinesisClientRecord markAggregate(KinesisClientRecord record) {
            ByteBuffer data = record.data();
            if (data.limit() < Integer.BYTES || data.getInt(0) != MAGIC) {
                return record;
            }
            return record.toBuilder().subSequenceNumber(Integer.MAX_VALUE).build();
        }
    }

    /** Creates process tasks that halt the JVM when their batch was not delivered, before the next one can be. */
    private static final class FailStopTaskFactory extends KinesisConsumerTaskFactory {
        @Override
        public ConsumerTask createProcessTask(ShardConsumerArgument argument, ProcessRecordsInput input) {
            var processor = (TrackedProcessor) argument.shardRecordProcessor();
            return new ConsumerTask() {
                @Override
                public TaskResult call() {
                    processor.isBatchDelivered = input.records().isEmpty();
                    try {
                        return FailStopTaskFactory.super.createProcessTask(argument, input).call();
                    } finally {
                        if (!processor.isBatchDelivered) {
                            halt(argument.shardInfo().shardId());
                        }
                    }
                }

                @Override
                public TaskType taskType() {
                    return TaskType.PROCESS;
                }
            };
        }

        /** Skips the shutdown hook, which would let the shard go on and ask for a checkpoint. */
        private static void halt(String shardId) {
            try {
                LOG.error("A batch of {} was not delivered. Halting, so that no checkpoint passes it", shardId);
            } finally {
                Runtime.getRuntime().halt(1);
            }
        }
    }

    /** Notes that the child process acknowledged a batch. The KCL runs one task of a shard at a time. */
    private static final class TrackedProcessor implements ShardRecordProcessor {
        private final ShardRecordProcessor delegate;
        private boolean isBatchDelivered;

        TrackedProcessor(ShardRecordProcessor delegate) {
            this.delegate = delegate;
        }

        @Override
        public void processRecords(ProcessRecordsInput input) {
            delegate.processRecords(input);
            isBatchDelivered = true;
        }

        @Override
        public void initialize(InitializationInput input) {
            delegate.initialize(input);
        }

        @Override
        public void leaseLost(LeaseLostInput input) {
            delegate.leaseLost(input);
        }

        @Override
        public void shardEnded(ShardEndedInput input) {
            delegate.shardEnded(input);
        }

        @Override
        public void shutdownRequested(ShutdownRequestedInput input) {
            delegate.shutdownRequested(input);
        }
    }
}
